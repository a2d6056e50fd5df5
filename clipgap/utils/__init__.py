"""File I/O, logging, signals, device transfers and drawing."""
