"""The data of the page's explorer, which `assets/data.js` decodes."""
