"""What lies below ASGI: clients' connections, their limits, and uvicorn's protocols."""
