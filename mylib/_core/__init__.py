"""What every family builds on. It knows no family by name."""
