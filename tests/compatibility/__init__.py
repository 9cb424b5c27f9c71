"""What users wrote and stored with the released fp8lab must keep working."""
