"""The lazy tensor's methods, grouped by topic."""
