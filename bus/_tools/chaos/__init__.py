"""`postbus chaos`: a trial puts a workload under random faults, and checks what it left in the database.

The command's own process injects the faults and runs the proxies. A supervisor process owns all that must not
outlive the command: the scratch database, the private server, and the fork server with its workers and publishers.
"""
