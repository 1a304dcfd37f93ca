"""What makes a checkpoint count: it is durable, it is read cold, and it restores the state."""
