"""Recording the experts that each token went to, and sending it there again."""
