"""Guesses at each sequence's next tokens. The model checks them all in one step, so they change only the speed."""
