"""The steps of `export`: building a graph, reducing its precision, verifying it and writing it."""
