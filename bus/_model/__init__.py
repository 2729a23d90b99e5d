"""Messages, agents, policies, errors and their stored forms. Nothing here does I/O."""
