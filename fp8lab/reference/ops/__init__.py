"""The operations that come with fp8lab, each in a folder of its own."""
