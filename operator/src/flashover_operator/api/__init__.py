"""The typed shapes of the resource, the chart's values and the stored records."""
