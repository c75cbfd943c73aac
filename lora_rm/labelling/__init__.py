"""Labels from a judge: a large model behind an OpenAI-compatible endpoint, and a written guideline."""
