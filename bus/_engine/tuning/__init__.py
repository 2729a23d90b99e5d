"""Speed-ups. The worker would be correct without any of them."""
