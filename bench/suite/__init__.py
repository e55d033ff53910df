"""thinwire beside PyTorch over shaped links. docs/performance.md gives the method."""
