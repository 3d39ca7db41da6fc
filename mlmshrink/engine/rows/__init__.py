"""From the rows to their cross-products, and products with Z for rows that stay in memory."""
