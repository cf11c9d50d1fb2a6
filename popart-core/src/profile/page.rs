//! The HTML page.

use super::Profile;

impl Profile {
    /// One page that needs no other file: memory by tile and by step, the timeline, tile balance, and a table of ops.
    pub fn to_html(&self) -> String {
        // In JSON a `<` can only stand in a string, where this escape means the same and can't close the element.
        let error = serde_json::json!(self.check_memory().err().map(|error| error.to_string()));
        let data = format!("[{},{error}]", self.to_json()).replace('<', "\\u003c");
        format!(
            include_str!("page.html"),
            style = include_str!("page.css"),
            script = include_str!("page.js"),
            data = data
        )
    }
}
