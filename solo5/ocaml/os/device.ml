(** The signatures that a unikernel is a functor over. They follow MirageOS's, but failures are exceptions. *)

(** A device failed, or can't be set up as asked. The text is for the user. *)
exception Error of string

let fail format = Printf.ksprintf (fun message -> raise (Error message)) format

module type TIME = sig
  (** Nanoseconds on the monotonic clock. *)
  val now : unit -> int

  (** Can be cancelled, so it suits [Lwt.pick]. *)
  val sleep_ns : int -> unit Lwt.t
end

module type BLOCK = sig
  type t
  type info = { sector_size : int; size_sectors : int }

  val get_info : t -> info

  (** [read device sector buffers] fills the buffers in turn. Each holds whole sectors. *)
  val read : t -> int -> Cstruct.t list -> unit Lwt.t

  val write : t -> int -> Cstruct.t list -> unit Lwt.t

  (** Makes every completed write survive a power cut. *)
  val flush : t -> unit Lwt.t
end

module type TCP = sig
  type t
  type flow

  (** Runs the function for each connection. The flow is closed when that ends, and reset if it fails. *)
  val listen : t -> (flow -> unit Lwt.t) -> unit

  (** Waits for data, and returns how many bytes it stored: 0 at the end of the stream. Can be cancelled. *)
  val read : flow -> Cstruct.t -> int Lwt.t

  (** Waits for room, and returns how many bytes it took. Can be cancelled. *)
  val write : flow -> Cstruct.t -> int Lwt.t
end
