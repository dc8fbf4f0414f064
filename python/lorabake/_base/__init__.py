"""What every layer shares: errors, the public data types, and small tools for text, JSON, types and files."""
