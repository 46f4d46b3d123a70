"""What eviction policies cost a model in quality: the work behind `flagops evaluate`."""
