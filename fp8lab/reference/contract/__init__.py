"""What an operation tells the rest of fp8lab: its values, budgets, faults and test cases."""
