"""The server's rim: gRPC services, state on disk, and the process."""
