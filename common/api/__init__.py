"""Requests and answers, as Python types and as the public protobuf messages."""
