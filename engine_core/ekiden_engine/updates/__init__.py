"""What changes while an engine serves: its weights and its adapters, and the tensors that a trainer sends."""
