(** A TCP server on a Solo5 network device. The protocols are smoltcp's. *)

include Device.TCP

(** [connect device ~port options] takes the device's name in the manifest. The address is 10.0.0.2/24 and [port],
    unless the options change that: [--ipv4=ADDRESS/PREFIX], [--ipv4-gateway=ADDRESS], [--port=N]. *)
val connect : string -> port:int -> string list -> t

(** As in ["10.0.0.2:80"]. *)
val address : t -> string
