//! Model families and downloads.
