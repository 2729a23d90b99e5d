"""Programs on top of the bus: the command line, the server, chaos, the demo and embedded Postgres."""
