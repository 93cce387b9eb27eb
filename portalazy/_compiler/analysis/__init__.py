"""Facts about a graph, such as the range of its values. Nothing here changes a graph."""
