"""What a model's weights are now, and which ones a cache's keys were computed with."""
