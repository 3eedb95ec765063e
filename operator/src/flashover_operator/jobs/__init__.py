"""What runs in a job's pod. A job needs no access to the API server."""
