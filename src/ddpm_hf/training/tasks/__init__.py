"""What a run optimises."""
