"""Measures real agent and server processes through their sockets, under load from this one."""
