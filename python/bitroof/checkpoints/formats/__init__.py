"""One small reader for each way of storing a quantized weight."""
