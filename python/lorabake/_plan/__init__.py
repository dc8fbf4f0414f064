"""The plan gives each output tensor its source, shape, type and place. It refuses before a byte is written."""
