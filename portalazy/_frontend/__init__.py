"""The lazy tensor, apart from any one array library."""
