"""The gRPC interface, generated from the .proto file beside it by `make protos`."""
