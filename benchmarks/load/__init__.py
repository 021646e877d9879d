"""Steps per second over HTTP, beside the server that users build by hand."""
