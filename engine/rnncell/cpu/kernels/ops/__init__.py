"""The ops of a time loop. Each is a struct of arguments, and a task that threads can divide."""
