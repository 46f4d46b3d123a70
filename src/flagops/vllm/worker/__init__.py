"""Inside the workers: their warm-up, their logs, and the counts that the front end reports."""
