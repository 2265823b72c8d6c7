"""What the center learns from past rounds, and the aggregation of labels."""
