"""What a policy in a live service needs: labels, contexts, many users, and explanations."""
