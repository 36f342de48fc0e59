"""The methods that maximise an objective, and the schedules that decide when they stop."""
