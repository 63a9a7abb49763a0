"""What a network is told, what it records, and how it runs."""
