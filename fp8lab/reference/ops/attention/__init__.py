"""The attention reference: exact values, their noise, replays and emulation."""
