name: site
