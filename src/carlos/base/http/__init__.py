"""HTTP/1.1 on sockets, for visitors, ticks and probes. It knows nothing of instances."""
