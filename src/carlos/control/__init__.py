"""What people ask for: the operations, and the API and console that lead to them."""
