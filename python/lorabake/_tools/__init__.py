"""The jobs beside merging: verify, inspect, convert and layout."""
