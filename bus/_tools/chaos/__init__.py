"""`postbus chaos`: a workload under random faults, and a check of what it left in the database.

The command's own process injects the faults and runs the proxy. A keeper process owns all that must not
outlive it: the scratch database, the private server, and the workers and publishers, which it forks.
"""
