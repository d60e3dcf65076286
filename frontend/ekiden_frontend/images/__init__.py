"""Pictures: from a URL or a file to the tiles that an engine takes, and the text that stands for them."""
