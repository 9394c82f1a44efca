"""The front door: command line, Python API and demo."""
