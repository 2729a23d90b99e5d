"""What people and programs do to a bus from outside, as plain data. The command line and the server share it."""
