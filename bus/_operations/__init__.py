"""The one home of each thing that people do to a bus. Python, the command line and HTTP all call it."""
