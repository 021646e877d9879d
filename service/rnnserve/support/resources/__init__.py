"""What requests share: memory, threads and places in queues."""
