"""What the box tells of its instances: history, capacity, memory, metrics and webhooks."""
