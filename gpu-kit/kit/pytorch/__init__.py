"""Programs that need PyTorch. Each runs in a process of its own."""
